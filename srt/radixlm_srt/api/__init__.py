"""Each API's wire format, free of HTTP."""
