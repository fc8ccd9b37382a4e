"""What each op is: signature, reference, autograd and samples. One package a family, and no Triton."""
