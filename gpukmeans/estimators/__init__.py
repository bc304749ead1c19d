"""The public models: they validate, choose the backend and expose results."""
