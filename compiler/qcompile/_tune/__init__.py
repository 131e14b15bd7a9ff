"""Choosing among a kernel family's variants: from records, from a model of the card, or by timing them."""
