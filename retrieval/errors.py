"""What the knowledge base reports. Each message says what is wrong and what to do."""


class KnowledgeError(Exception):
    """The base cannot work just now: a missing package or model, or a store that cannot be reached."""


class DocumentError(KnowledgeError):
    """A document or a file cannot be taken as it is."""
