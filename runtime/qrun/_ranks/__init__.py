"""A split artifact runs as one process for each rank. Their leader holds no device, so it can always end them."""
