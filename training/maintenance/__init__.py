"""What `maintain` decides by: the served traffic, whether it has drifted, and the record of each round."""
