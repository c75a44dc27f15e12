"""What merges the branches of a block: the paper's transforms, and the operators that they reach across."""
