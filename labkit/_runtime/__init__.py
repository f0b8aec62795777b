"""What the operations share. A call passes through `repeat`, `checks`, `dispatch` and `launch`."""
