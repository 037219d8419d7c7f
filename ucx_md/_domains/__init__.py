"""The plugin contract, UCT's calls, and finding and choosing domains."""
