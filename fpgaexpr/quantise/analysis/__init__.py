"""Facts about a real program that follow from its structure alone, with no data.

`prepare` first rewrites the few operations that have no integer form. `expressions` answers
questions about single expressions, and `weighted` views a sum of weights times a value as a matrix
product. `structure` combines both into facts about the whole program: which values have a format to
choose, which share one, and along which dimensions a scale may vary.

An array is *over a stage's domain* if it has one dimension for each of the stage's axes and then
one for each reduction axis. Such arrays are kept *compact*, with length 1 wherever they do not
vary, so that their shape shows what they depend on.
"""
