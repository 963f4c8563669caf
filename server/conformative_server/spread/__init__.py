"""`spread`: begin more samples than were asked for, and finish those that differ most."""
