"""The AutoAssign loss. equations.py has the paper's maths for one box; loss.py sums it over a batch."""
