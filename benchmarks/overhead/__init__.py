"""What a gateway adds to each request: Toolway beside its peers, in one interleaved run. It needs Linux."""
