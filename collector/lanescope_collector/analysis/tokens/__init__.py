"""Measures how far predicted token counts are from the provider's, and advises reserves that cover the error."""
