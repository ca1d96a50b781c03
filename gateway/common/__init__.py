"""Small parts that several layers share: globs, masking secrets, timers, background and heavy work, Redis."""
