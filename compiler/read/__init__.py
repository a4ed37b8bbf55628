"""From files to the IR: parsing, old opsets and unofficial dialects."""
