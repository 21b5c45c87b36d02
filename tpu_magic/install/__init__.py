"""What is installed, and changing that safely. Which packages belong together is for a backend to say."""
