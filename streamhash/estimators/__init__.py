"""What all estimators share. Each is an encoder, an index and a head."""
