"""Images, audio and video. Each is a *medium*, and code elsewhere treats all three alike.

A record holds its media as *references*, in a column for each medium. Preparing *measures* each file: that finds any
damage, and gives a *size*. The processor says what text stands for media of that size. Pixels and samples are loaded
only by the collator.
"""

from tuning_data.media.audio import Audio
from tuning_data.media.images import Images
from tuning_data.media.medium import Medium
from tuning_data.media.video import Video

IMAGES, AUDIO, VIDEO = Images(), Audio(), Video()
MEDIA: tuple[Medium, ...] = IMAGES, AUDIO, VIDEO
MEDIA_COLUMNS = tuple(medium.column for medium in MEDIA)
