"""Finding, loading and feeding policies."""
