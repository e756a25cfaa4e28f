"""The report for people, drawn from the stored result alone."""
