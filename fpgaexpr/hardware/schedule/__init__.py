"""Decides where and when each operation of a hardware design runs."""
