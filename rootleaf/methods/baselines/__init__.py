"""The classical classifiers of Aamir et al.'s Table 3. The paper gives none of their settings."""
