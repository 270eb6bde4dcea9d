def test_the_triton_examples_match_their_references(interpreted):
    interpreted("example_cases.py")
