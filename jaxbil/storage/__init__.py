"""Files in and out: run folders with their stages, arrays, other libraries' tensor files, and the Hub."""
