"""Random fills, dropout and multinomial, on Philox."""
