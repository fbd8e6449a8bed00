"""Ways into models that were written without cutenorm: module patching and a torch.compile backend."""
