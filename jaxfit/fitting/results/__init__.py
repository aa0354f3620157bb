"""What a fit returns, and all that is computed from it afterwards."""
