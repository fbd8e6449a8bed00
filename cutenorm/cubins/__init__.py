"""Where a kernel's cubin comes from: a bundle, the disk cache, or the compiler."""
