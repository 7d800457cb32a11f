"""The parts of `cvops run`. None of them imports torch.

The command starts the program through `posix` or `windows`, and passes its options on through
`settings`. Each Python of the program then runs `inside.start`. Those processes write what happens
to a log (`cvops._usage`), from which `report` makes the closing report. A process that ends in
an exception logs what `failures` and `causes` make of it.
"""
