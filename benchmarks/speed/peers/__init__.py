"""The engines that Paceline is compared with."""
