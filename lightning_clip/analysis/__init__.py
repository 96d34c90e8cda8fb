"""Numbers computed from embeddings and predictions. No drawing."""
