"""Enforces `uniqueItems`, which no grammar can express, by steering a document as it is written."""
