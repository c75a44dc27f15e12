"""Changes that the user asks for, to a model's interface, opset or types. None of them edits its argument."""
