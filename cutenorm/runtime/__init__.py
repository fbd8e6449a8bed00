"""From tensors to launches: layouts, memoised plans, the driver, and where cubins come from."""
