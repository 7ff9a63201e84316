"""Files as text, as JSON values and as rows of cells."""
