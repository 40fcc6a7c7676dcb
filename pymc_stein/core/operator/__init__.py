"""The Stein operator, which turns trial functions into control variates."""
