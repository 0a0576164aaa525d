"""The mathematics, as pure functions of tensors. Throughout, `utility[..., i, j] > 0` means that j beats i."""
