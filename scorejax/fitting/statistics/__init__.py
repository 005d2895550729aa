"""Statistical routines that the estimators share."""
