"""What surrounds the method of dynamics: its frames and log, their summary, and the job that resumes."""
