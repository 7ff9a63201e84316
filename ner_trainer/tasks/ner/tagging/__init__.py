"""The head that gives each word an IOB2 tag."""
