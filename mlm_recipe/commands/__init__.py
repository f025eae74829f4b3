"""Each command calls one public function, and yields the lines to print."""
