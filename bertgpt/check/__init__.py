"""A self-test of the attached devices: right answers first, then speed."""
