"""OpenAI's wire format, and the dialects that providers speak in its name. Nothing here does I/O."""
