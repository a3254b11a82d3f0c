"""What tests share: cases, the oracle, and how close a result must be."""
