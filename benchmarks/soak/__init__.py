"""Mixed traffic over two replicas and a real Redis while everything fails in turn, and then an audit."""
