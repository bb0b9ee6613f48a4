"""`instep run --survive`: a job that goes on when it loses a rank, and takes in the rank's replacement."""
