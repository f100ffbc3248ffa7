"""What users rely on. These tests know only the command line, HTTP and files, so they outlive any rewrite."""
