"""Images, from their files to the embeddings of their tokens."""
