"""What every kernel template uses to write values, indices and its frame as C."""
