"""Connections, dialects and transactions. No router can redirect these queries."""
