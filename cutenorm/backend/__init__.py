"""The compile pass, which fuses each norm in a graph of Dynamo's with its neighbours before Inductor gets it."""
