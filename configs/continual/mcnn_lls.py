# Chen, Xue, Jia, Song and Mei: MCNN, for dark openings such as tunnel portals. `fsdet stream` makes it MCNN-LLS.
_base_ = "mcnn.py"

reviewer = "ellipse"
