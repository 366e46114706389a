"""auto_resume: saves, stops and resumes the fits of a script that knows nothing of trainshed."""
