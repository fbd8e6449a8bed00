"""CuTe DSL code. It never imports torch, and is imported only when a variant has to be compiled."""
