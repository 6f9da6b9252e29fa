"""Records a step, finds what stopped or spoilt its gradients, and proves it in a replay."""
